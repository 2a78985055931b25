"""Reading the PyCapsule objects through which extension modules export pointers."""

import ctypes

_GetName = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
_GetPointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)


def get_capsule_name(capsule: object) -> bytes | None:
    """Return the name of `capsule`. Cython uses the C signature of the function that it holds."""
    name: bytes | None = _GetName(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    return name


def get_capsule_pointer(capsule: object) -> int:
    name = get_capsule_name(capsule)
    return int(_GetPointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name))
