"""The one general way to make stock code fast: trace it, and let PyTorch's Inductor fuse what lies between our kernels.

Dynamo and autograd play no part in a step. Forward and backward are traced together, once for each kind of layer and
for any number of rows and tokens, and the fused layer then calls the two compiled graphs itself.
"""
