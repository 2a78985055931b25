"""Communication between processes through MPI."""
