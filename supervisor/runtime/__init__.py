"""The I/O around the pure core: launching, watching and tearing down."""
