"""Lists the private torch names that the package uses, and checks that torch still has them."""

import ast
import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

PACKAGE = Path(__file__).resolve().parents[1] / "engine"

# Names that are reached from the `torch` module.
GLOBALS = {
    "torch._C._cuda_hasPrimaryContext",
    "torch._C._current_autograd_node",
    "torch._C._distributed_c10d._create_work_from_future",
    "torch._C._set_grad_enabled",
    "torch._dynamo",
    "torch._foreach_copy_",
    "torch._foreach_mul_",
    "torch._fused_sgd_",
    "torch._guards.active_fake_mode",
    "torch._subclasses.fake_tensor.FakeTensor",
    "torch._subclasses.fake_tensor.FakeTensorMode",
    "torch._subclasses.fake_tensor.in_kernel_invocation_manager",
    "torch._utils",
    "torch.autograd._engine_run_backward",
    "torch.autograd.profiler._is_profiler_enabled",
    "torch.distributed._composable.replicate",
    "torch.distributed._composable_state._module_state_mapping",
    "torch.distributed.tensor.debug._clear_fast_path_sharding_prop_cache",
    "torch.distributed.tensor.debug._clear_python_sharding_prop_cache",
    "torch.nn.modules.batchnorm._NormBase",
    "torch.ops.aten._local_scalar_dense.default",
    "torch.optim.optimizer._global_optimizer_post_hooks",
    "torch.optim.optimizer._global_optimizer_pre_hooks",
    "torch.storage._load_from_bytes",
    "torch.utils._python_dispatch.TorchDispatchMode",
    "torch.utils._python_dispatch._disable_current_modes",
    "torch.utils.data._utils.signal_handling._set_SIGCHLD_handler",
}

# Attributes of torch's objects, by the class that defines them.
ATTRIBUTES = {
    "torch.Tensor": "_backward_hooks _indices _post_accumulate_grad_hooks _values _version",
    "torch.UntypedStorage": "_swap_data_ptr_",
    "torch._dynamo.OptimizedModule": "_orig_mod",
    "torch._ops.OpOverload": "_schema",
    "torch.distributed.ProcessGroup": "_get_backend _get_sequence_number_for_group",
    "torch.distributed.ProcessGroupGloo._Options": "_timeout",
    "torch.distributed.elastic.agent.server.SimpleElasticAgent": (
        "_construct_event _monitor_workers _shutdown _start_workers _stop_workers"
    ),
    "torch.nn.Module": (
        "_backward_hooks _backward_pre_hooks _buffers _metadata _modules "
        "_apply _non_persistent_buffers_set"
    ),
    "torch.nn.MultiheadAttention": "_reset_parameters",
    "torch.nn.parallel.DistributedDataParallel": (
        "_build_debug_param_to_name_mapping _build_params_for_reducer _comm_hooks _ddp_init_helper "
        "_delay_all_reduce_params _remove_autograd_hooks _set_static_graph _use_python_reducer "
        "_check_reducer_finalized _delay_all_reduce_all_params _post_forward _pre_forward "
        "_run_ddp_forward"
    ),
    "torch.distributed.optim.ZeroRedundancyOptimizer": "_verify_same_dense_param_type",
    "torch.optim.Optimizer": "_optimizer_step_post_hooks _optimizer_step_pre_hooks",
    "torch.optim.SGD": "_step_supports_amp_scaling",
    "torch.optim.lr_scheduler.LRScheduler": "_initial_step _last_lr _wrapped_by_lr_sched",
    "torch.optim.lr_scheduler.SequentialLR": "_milestones _schedulers",
    "torch.utils.data.DataLoader": "_get_iterator _index_sampler _iterator",
}
LISTED_ATTRIBUTES = {name for names in ATTRIBUTES.values() for name in names.split()}

# Other libraries' attributes, which the search cannot tell from torch's.
NOT_TORCH = {"_asdict", "_fields", "_replace"}  # named tuples
NOT_TORCH |= {"_actions", "_immutable", "_log_incompatible_keys", "_path_handlers"}
NOT_TORCH |= {"_frac_part", "_indexes_subset", "_int_part", "_map_func", "_val_metric"}
NOT_TORCH |= {"_exit", "_hookline_iteration"}  # looked up by name
NOT_TORCH |= {"_st_info"}  # no class has it; tests/parallel/test_tensor.py fails if DDP drops it


def is_private(name):
    return re.search(r"(^|\.)_[A-Za-z]", name) is not None


def class_has(cls, name):
    """Return whether `name` is an attribute of `cls`, or one that its methods use on `self`."""
    if hasattr(cls, name):
        return True
    bases = [base for base in cls.__mro__ if base.__module__.startswith("torch.")]
    written_in_python = [base for base in bases if not base.__module__.startswith("torch._C")]
    return any(re.search(rf"\.{name}\b", inspect.getsource(base)) for base in written_in_python)


class Search(ast.NodeVisitor):
    """Collects the private names in one file."""

    def __init__(self, source):
        self.imports = {}  # local name -> dotted name
        self.globals = set()  # dotted names under torch
        self.inherited = set()  # attributes that a subclass shares with its torch base class
        self.read = set()  # attributes of any object
        self.defined = set()
        self.visit(ast.parse(source))

    def dotted(self, node):
        if isinstance(node, ast.Attribute):
            return (parent := self.dotted(node.value)) and f"{parent}.{node.attr}"
        return self.imports.get(node.id) if isinstance(node, ast.Name) else None

    def add_global(self, dotted):
        if dotted.startswith("torch.") and is_private(dotted):
            self.globals.add(dotted)

    def add_string(self, node):
        if isinstance(node, ast.Constant) and re.fullmatch(r"_[A-Za-z]\w*", str(node.value)):
            self.read.add(node.value)

    def visit_Import(self, node):
        for alias in node.names:
            top = alias.name.partition(".")[0]
            self.imports[alias.asname or top] = alias.name if alias.asname else top
            self.add_global(alias.name)

    def visit_ImportFrom(self, node):
        for alias in node.names if not node.level else ():
            self.imports[alias.asname or alias.name] = f"{node.module}.{alias.name}"
            self.add_global(f"{node.module}.{alias.name}")

    def visit_Constant(self, node):
        if re.fullmatch(r"torch(\.\w+)+", str(node.value)):
            self.add_global(node.value)

    def visit_Attribute(self, node):
        if dotted := self.dotted(node):
            return self.add_global(dotted)
        is_own = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) in ("self", "cls")
        (self.defined if is_own else self.read).add(node.attr)
        self.generic_visit(node)

    def visit_Call(self, node):
        if re.search(r"^(get|has|set)attr$|\.(get|pop)$", ast.unparse(node.func)):
            for argument in node.args[:2]:
                self.add_string(argument)
        self.generic_visit(node)

    def visit_Subscript(self, node):
        if isinstance(node.ctx, ast.Store) and isinstance(node.slice, ast.Constant):
            self.defined.add(node.slice.value)  # as in `vars(model)["_mine"] = ...`
        self.add_string(node.slice)
        self.generic_visit(node)

    def visit_Compare(self, node):
        self.add_string(node.left)
        self.generic_visit(node)

    def visit_FunctionDef(self, node):
        self.defined.add(node.name)
        self.generic_visit(node)

    def visit_Name(self, node):
        if isinstance(node.ctx, ast.Store):
            self.defined.add(node.id)

    def visit_ClassDef(self, node):
        names = {child.name for child in node.body if isinstance(child, ast.FunctionDef)}
        names |= set(re.findall(r"\bself\.(\w+)", ast.unparse(node)))
        for base in map(self.dotted, node.bases):
            if base and base.startswith("torch."):
                self.inherited |= {
                    n for n in names if is_private(n) and class_has(resolve_name(base), n)
                }
        self.generic_visit(node)


def private_names(sources):
    """Return torch's private globals, and the private attributes that `sources` do not define.

    An attribute that shares its name with one of the package's own is found only once listed.
    """
    searches = [Search(source) for source in sources]
    defined = {name for search in searches for name in search.defined} - LISTED_ATTRIBUTES
    foreign = {name for search in searches for name in (search.read - defined) | search.inherited}
    found = {name for search in searches for name in search.globals}
    return found, set(filter(is_private, foreign))


def test_the_search_finds_each_way_to_use_a_private_name():
    source = """
import os
import torch.distributed as dist
from torch.optim import Optimizer
from torch._guards import active_fake_mode

class Mine(Optimizer):
    def _patch_step_function(self): ...
    def _own(self, tensor):
        self._count = tensor._version + self._count + self._own(os._exit)
        return dist._tools, getattr(tensor, "_base"), vars(tensor)["_cdata"], "torch._dynamo"
"""
    assert private_names([source]) == (
        {"torch._guards.active_fake_mode", "torch.distributed._tools", "torch._dynamo"},
        {"_patch_step_function", "_version", "_base", "_cdata"},
    )


def test_the_lists_hold_exactly_the_private_names_in_use():
    used = private_names(path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py"))
    advice = "Use a public API if one serves. Otherwise update the lists in this file."
    assert used[0] == GLOBALS, advice
    assert used[1] - NOT_TORCH == LISTED_ATTRIBUTES, advice


@pytest.mark.parametrize("dotted", sorted(GLOBALS))
def test_torch_has_the_global(dotted):
    if "_cuda_" in dotted and not torch.backends.cuda.is_built():
        pytest.skip("this torch was built without CUDA")
    assert resolve_name(dotted) is not None


@pytest.mark.parametrize("owner", ATTRIBUTES)
def test_torch_has_the_attributes(owner):
    if owner == "torch.UntypedStorage" and torch.__version__ < "2.14":
        pytest.skip("the package copies gradients where torch cannot swap storages")
    assert [
        name for name in ATTRIBUTES[owner].split() if not class_has(resolve_name(owner), name)
    ] == []
