"""Drop-ins for the convolutions and polyphase filters of `scipy.signal`."""

from jconv._src.adapters.resampling import resample_poly, upfirdn
from jconv._src.adapters.signal import convolve, convolve2d, correlate, correlate2d
from jconv._src.names import publish

__all__ = ["convolve", "convolve2d", "correlate", "correlate2d", "resample_poly", "upfirdn"]
publish(__name__)
