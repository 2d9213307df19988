"""Drop-ins for `jax.lax.conv_general_dilated` and `jax.lax.conv_transpose`.

lax itself checks the arguments and resolves the padding. What jconv has no form for goes to lax
unchanged: integers, strides together with input dilation, and empty arrays.
"""

from jconv._src import names as _names
from jconv._src.adapters.lax import conv_general_dilated, conv_transpose

__all__ = ["conv_general_dilated", "conv_transpose"]

_names.publish(__name__)
