"""A layer for each kind of tensor, and a small model around two of them."""

import torch
from torch import nn
from torch.nn.utils import parametrizations

WIDTH, ROWS = 8, 24  # the vector units of fused kernels need tensors of some size
KINDS = {}


def kind(layer):
    KINDS[layer.__name__] = layer
    return layer


def weight(*shape, dtype=torch.float32):
    return nn.Parameter(torch.randn(shape, dtype=dtype) * 0.3)


class Layer(nn.Module):
    """Its input has a sample's features, then its step and its id. `change` is added to the first.

    No result depends on how a step's samples are divided, so one process gives the right answer.
    """

    def forward(self, samples):
        x, rest = samples.split([WIDTH, 2], dim=1)
        change = self.change(x, rest[:, 0].long(), rest[:, 1].long())
        return torch.cat([(x + change).tanh().float(), rest], dim=1)

    def change(self, x, steps, ids):
        return x @ self.odd


@kind
class Sliced(Layer):
    def __init__(self):
        super().__init__()
        self.odd, self.other = map(nn.Parameter, weight(WIDTH, 2 * WIDTH).data.chunk(2, dim=1))

    def change(self, x, steps, ids):
        return x @ self.odd @ self.other


@kind
class Transposed(Layer):
    def __init__(self):
        super().__init__()
        self.odd = nn.Parameter(weight(WIDTH, WIDTH).data.t())


@kind
class ChannelsLast(Layer):
    def __init__(self):
        super().__init__()
        self.odd = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)

    def change(self, x, steps, ids):
        return self.odd(x.reshape(-1, 2, 2, 2)).flatten(1)


@kind
class Sparse(Layer):
    """The outputs are added, so that all three gradients start from the same memory."""

    def __init__(self):
        super().__init__()
        self.odd, self.other = (nn.Embedding(ROWS, WIDTH, sparse=True) for _ in range(2))
        self.dense = nn.Linear(WIDTH, WIDTH)

    def change(self, x, steps, ids):
        return self.dense(x) + self.odd(ids) + self.other(ids // 3)


@kind
class SparseByFunction(Layer):
    sparse_gradient = True

    def __init__(self):
        super().__init__()
        self.odd = weight(ROWS, WIDTH)

    def change(self, x, steps, ids):
        return nn.functional.embedding(ids // 2, self.odd, sparse=self.sparse_gradient)


@kind
class SparseTiedToDense(Layer):
    def __init__(self):
        super().__init__()
        self.odd, self.head = nn.Embedding(ROWS, WIDTH, sparse=True), nn.Linear(WIDTH, ROWS)
        self.head.weight = self.odd.weight

    def change(self, x, steps, ids):
        return self.odd(ids) + self.head(x)[:, :WIDTH]


@kind
class Complex(Layer):
    def __init__(self):
        super().__init__()
        self.odd, self.real = weight(WIDTH, dtype=torch.cfloat), weight(WIDTH)

    def change(self, x, steps, ids):
        return (x.float() * self.odd.square()).imag * self.real


@kind
class Integer(Layer):
    def __init__(self):
        super().__init__()
        self.odd = nn.Parameter(torch.randint(-3, 4, (WIDTH, WIDTH), dtype=torch.int8), False)
        self.scale = weight(WIDTH)
        self.register_buffer("order", torch.randperm(WIDTH).short())
        self.register_buffer("mask", torch.rand(WIDTH) > 0.3)

    def change(self, x, steps, ids):
        return (x @ self.odd.float() * self.scale * self.mask)[:, self.order.long()]


@kind
class Scalar(Layer):
    def __init__(self):
        super().__init__()
        self.odd = weight()

    def change(self, x, steps, ids):
        return x * self.odd


@kind
class Empty(Layer):
    def __init__(self):
        super().__init__()
        self.odd, self.other = weight(WIDTH, 0), weight(0, WIDTH)
        self.register_buffer("nothing", torch.zeros(0))

    def change(self, x, steps, ids):
        return x @ self.odd @ self.other


@kind
class Tied(Layer):
    """`Net` gives its two layers the same tensor."""

    def __init__(self):
        super().__init__()
        self.odd = weight(WIDTH, WIDTH)


@kind
class Frozen(Layer):
    def __init__(self):
        super().__init__()
        self.odd = weight(WIDTH, WIDTH).requires_grad_(False)


@kind
class Unused(Layer):
    def __init__(self):
        super().__init__()
        self.odd, self.scalar, self.used = weight(WIDTH), weight(), weight(WIDTH)

    def change(self, x, steps, ids):
        return x * self.used


@kind
class UsedBySomeRanks(Layer):
    """Each half of a step's samples has a weight of its own. Step 1 uses neither."""

    def __init__(self):
        super().__init__()
        self.odd, self.other, self.used = weight(WIDTH), weight(WIDTH), weight(WIDTH)

    def change(self, x, steps, ids):
        change = x * self.used
        for own, chosen in ((self.odd, ids < ROWS // 2), (self.other, ids >= ROWS // 2)):
            if (chosen := chosen & (steps != 1)).any():
                change = change + own * chosen[:, None]
        return change


@kind
class Lazy(Layer):
    def __init__(self):
        super().__init__()
        self.odd = nn.LazyLinear(WIDTH)

    def change(self, x, steps, ids):
        return self.odd(x)


@kind
class Parametrized(Layer):
    def __init__(self):
        super().__init__()
        self.odd = parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))
        self.other = parametrizations.orthogonal(nn.Linear(WIDTH, WIDTH), orthogonal_map="cayley")

    def change(self, x, steps, ids):
        with torch.autocast(x.device.type, enabled=False):
            return self.other(self.odd(x))


@kind
class Double(Layer):
    def __init__(self):
        super().__init__()
        self.odd, self.other = weight(WIDTH, dtype=torch.float64), weight(WIDTH, WIDTH)

    def change(self, x, steps, ids):
        return x @ self.other * self.odd


@kind
class Half(Layer):
    dtype = torch.float16

    def __init__(self):
        super().__init__()
        self.odd, self.other = weight(WIDTH, WIDTH, dtype=self.dtype), weight(WIDTH)
        self.odd.data *= 0.01  # so that rounding is small beside an update

    def change(self, x, steps, ids):
        return x @ self.odd.float() * (1 + self.other)


@kind
class BFloat(Half):
    dtype = torch.bfloat16


@kind
class ConstantBuffers(Layer):
    def __init__(self):
        super().__init__()
        self.odd = weight(WIDTH, WIDTH)
        self.register_buffer("expanded", torch.arange(float(WIDTH)).expand(2, WIDTH))
        self.register_buffer("sliced", torch.randn(WIDTH, 2)[:, 0])
        self.register_buffer("graph", torch.eye(WIDTH).roll(1, 0).to_sparse())
        self.register_buffer("rows", torch.eye(WIDTH).to_sparse_csr(), persistent=False)
        self.ones = nn.Parameter(torch.ones(1).expand(WIDTH), requires_grad=False)
        self.register_buffer("phases", torch.ones(WIDTH, dtype=torch.cfloat), persistent=False)

    def change(self, x, steps, ids):
        factors = self.expanded[1] * self.sliced * self.phases.real * self.ones / WIDTH
        return x @ self.odd @ self.graph.to_dense() * factors


@kind
class Cache(Layer):
    """A non-persistent table that grows to the largest id that its rank has met."""

    def __init__(self):
        super().__init__()
        self.weight, self.length = weight(WIDTH), (0,)
        self.register_buffer("odd", torch.zeros(0), persistent=False)

    def change(self, x, steps, ids):
        if ids.max() >= self.length[0]:
            self.length = (int(ids.max()) + 1,)
            self.odd = torch.arange(*self.length, device=x.device).sin()
        return self.odd[ids, None] * self.weight


@kind
class NonPersistent(Layer):
    """Training changes the buffer, so an exact resume needs it."""

    def __init__(self):
        super().__init__()
        self.weight = weight(WIDTH)
        self.register_buffer("odd", torch.zeros(ROWS), persistent=False)

    def change(self, x, steps, ids):
        if self.training:
            self.odd[steps] = 1
        return x * self.weight * self.odd.sum()


@kind
class Growing(Layer):
    """One buffer lists the steps so far, one starts as None and differs by rank, one ends so."""

    def __init__(self):
        super().__init__()
        self.weight = weight(WIDTH)
        self.register_buffer("odd", torch.tensor([-1]))
        self.register_buffer("ranks_own", None)
        self.register_buffer("cleared", torch.ones(1))

    def change(self, x, steps, ids):
        if self.training:
            self.odd = torch.cat([self.odd, steps]).unique()
            self.cleared = None
            self.ranks_own = torch.zeros(int(ids.max()), device=x.device)
        return x * self.weight * len(self.odd)


@kind
class ResizedInPlace(Layer):
    """Like the observers of quantization, it resizes its buffer in training and on loading."""

    def __init__(self):
        super().__init__()
        self.weight = weight(WIDTH)
        self.register_buffer("odd", torch.ones(1))

    def change(self, x, steps, ids):
        if self.training:
            self.odd.resize_(int(steps[0]) + 2).fill_(0.5)
        return x * self.weight * self.odd.sum()

    def _load_from_state_dict(self, state, prefix, *args):
        if prefix + "odd" in state:
            self.odd.resize_(state[prefix + "odd"].shape)
        super()._load_from_state_dict(state, prefix, *args)


class Mixer(Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def change(self, x, steps, ids):
        return self.linear(x)


class Net(nn.Module):
    """Under pipeline, each of two stages has a layer of the kind and an ordinary one."""

    def __init__(self, name):
        super().__init__()
        self.layers = nn.Sequential(Mixer(), KINDS[name](), KINDS[name](), Mixer())
        if name == "Tied":
            self.layers[2].odd = self.layers[1].odd

    def forward(self, batch):
        output = self.layers(batch[0])
        return self.pipeline_loss(output, batch[1]) if self.training else output

    def pipeline_layers(self):
        return list(self.layers)

    def pipeline_loss(self, output, target):
        return (output[:, :WIDTH] - target).square().mean()


def with_dense_gradients(model):
    for module in model.modules():
        module.sparse = module.sparse_gradient = False
    return model


def batches(seed, steps, size=8):
    """Whole batches. In each, the first half of the samples has the lower half of the ids."""
    generator, made = torch.Generator().manual_seed(seed), []
    for step in range(steps):
        x, target = torch.randn(2, size, WIDTH, generator=generator)
        ids = torch.randint(ROWS // 2, (size,), generator=generator)
        ids[size // 2 :] += ROWS // 2
        made.append([torch.cat([x, torch.full((size, 1), step), ids[:, None]], dim=1), target])
    return made
