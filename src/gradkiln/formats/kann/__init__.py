"""The model files of the KANN C library and of rspamd."""
