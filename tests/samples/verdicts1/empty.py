dim = 4096
