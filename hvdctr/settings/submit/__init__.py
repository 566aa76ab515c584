"""The settings of `hvdctr submit`."""
