"""Models of the KANN C library and of rspamd, as modules."""

from gradkiln.formats.kann.model import Model, load

__all__ = ["Model", "load"]
