METHODS = ("hdl", "belief-shift", "bae", "hill", "gist")
