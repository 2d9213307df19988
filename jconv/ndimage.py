"""Drop-ins for the linear filters of `scipy.ndimage`. They never use the FFT."""

from jconv._src import names as _names
from jconv._src.adapters.ndimage import convolve, correlate, gaussian_filter, uniform_filter

__all__ = ["convolve", "correlate", "gaussian_filter", "uniform_filter"]
_names.publish(__name__)
