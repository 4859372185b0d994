"""Video input and output: files, streams and cameras. PyAV is imported only to open one."""
