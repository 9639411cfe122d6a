"""One file for each kind of log. `diagnose.FORMATS` lists them."""
