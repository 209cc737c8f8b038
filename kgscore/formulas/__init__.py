"""Each op as a plain, differentiable PyTorch formula: the specification.

The formulas run float64 tensors, which makes them the test oracle, and give the derivatives that the kernels lack:
those of `torch.func`, forward mode, and second derivatives.
"""
