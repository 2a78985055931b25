#!/usr/bin/env bash
# Create a virtual environment whose Python is 64-bit Arm's, emulated by QEMU, on x86-64 Debian.
#
#   tools/setup_arm_emulation.sh DIRECTORY [PACKAGE...]
#   DIRECTORY/bin/python -m pytest tests/test_vector_math.py
#
# It imports pullback from this checkout. PACKAGE... are installed too, such as the oracle `jax`.
# It needs micromamba and python3.15, and root if Debian's packages are not installed yet.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")
environment=$(realpath --canonicalize-missing "${1:?Usage: $0 DIRECTORY [PACKAGE...]}")
shift
version=3.15
site_packages=$environment/lib/python$version/site-packages

debian_packages=(qemu-user-static libc6-arm64-cross libgcc-s1-arm64-cross libstdc++6-arm64-cross)
if ! dpkg --status "${debian_packages[@]}" &>/dev/null; then
    apt-get update -qq
    apt-get install -qq --no-install-recommends "${debian_packages[@]}"
fi

micromamba create --quiet --yes --no-pyc --prefix "$environment/base" --platform linux-aarch64 \
    --override-channels --channel conda-forge "python=$version"

mapfile -t dependencies < <("python$version" -c '
import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")
' <"$checkout/pyproject.toml")
# pip matches each platform tag exactly, so every glibc version that wheels use is listed.
"python$version" -m pip install --quiet --no-compile --root-user-action ignore --upgrade \
    --target "$site_packages" --only-binary :all: --platform=manylinux_2_{17..36}_aarch64 \
    "${dependencies[@]}" hypothesis mpmath pytest "$@"
echo "$checkout/src" >"$site_packages/pullback.pth"
# Bytecode is portable, and compiling it under emulation is many times slower.
"python$version" -m compileall -qq -x /tests/ "$site_packages" "$checkout/src"

echo "home = $environment/base/bin" >"$environment/pyvenv.cfg"
mkdir -p "$environment/bin"
# `-0` makes this launcher `sys.executable`, so subprocesses are emulated too. With QEMU's default
# CPU, `max`, NumPy's own matrix products are wrong.
cat >"$environment/bin/python" <<LAUNCHER
#!/bin/sh
exec qemu-aarch64-static -cpu neoverse-n1 -L /usr/aarch64-linux-gnu -0 "$environment/bin/python" \\
    "$environment/base/bin/python$version" "\$@"
LAUNCHER
chmod +x "$environment/bin/python"
