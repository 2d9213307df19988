"""The ops of `jconv.quant`."""
