"""From counts to bytes, seconds and dollars. All of it is modelled."""

import sys

from mrc import _CommandPackage

sys.modules[__name__].__class__ = _CommandPackage
