"""Drop-ins for the linear filters of `scipy.ndimage`. They never use the FFT."""

from jconv._src.adapters.ndimage import convolve, correlate, gaussian_filter, uniform_filter
from jconv._src.names import publish

__all__ = ["convolve", "correlate", "gaussian_filter", "uniform_filter"]
publish(__name__)
