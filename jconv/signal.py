"""Drop-ins for the convolutions and polyphase filters of `scipy.signal`."""

from jconv._src import names as _names
from jconv._src.adapters.polyphase import resample_poly, upfirdn
from jconv._src.adapters.signal import convolve, convolve2d, correlate, correlate2d

__all__ = ["convolve", "convolve2d", "correlate", "correlate2d", "resample_poly", "upfirdn"]
_names.publish(__name__)
