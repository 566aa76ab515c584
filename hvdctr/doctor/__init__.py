"""`hvdctr doctor`: every check on every host, with nothing left out because an earlier host failed."""
