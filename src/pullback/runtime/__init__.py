"""What compiled code runs on: its loader, its entry point, threads and memory."""
