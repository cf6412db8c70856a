"""Each private name of another library is in one module, which does without it; and no kernel comes from the hub."""

import ast
import pickle
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from fastai.learner import Learner
from helpers import make_learner, weights
from processes import run_ranks
from torch.nn.parallel import DistributedDataParallel

import longdoc_fastai
from longdoc_fastai import compat


def test_no_other_module_uses_a_private_name_of_another_library():
    files = [file for file in Path(longdoc_fastai.__file__).parent.rglob("*.py") if file.stem != "compat"]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    ours |= {n.attr for n in attributes if isinstance(n.ctx, ast.Store) and ast.unparse(n.value) == "self"}
    used = {node.attr for node in attributes if node.attr.startswith("_") and not node.attr.endswith("__")}
    ours |= {"_asdict", "_fields", "_replace"}  # the public methods of a named tuple
    assert used - ours == {"_do_epoch", "_with_events"}, "`check_loop_steps` guards these two"
    assert not [node.module for node in nodes if isinstance(node, ast.ImportFrom) and "._" in (node.module or "")]


def test_a_tensor_without_a_count_of_changes_always_counts_as_changed():
    with torch.inference_mode():
        tensor = torch.ones(2)
    for uncounted in (tensor, object()):
        assert compat.change_count(uncounted) != compat.change_count(uncounted)


def test_adding_without_foreach(monkeypatch):
    class OnDevice(torch.Tensor):
        is_cpu = False

    monkeypatch.delattr(torch, "_foreach_add_")
    compat.add_all(totals := [torch.ones(2).as_subclass(OnDevice)], [torch.ones(2)])
    assert totals[0].tolist() == [2, 2]


def test_an_encoder_that_shows_no_hooks_or_attention():
    class Bare:
        config = object()

        def modules(self):
            return [self]

    compat.remove_capture_hooks(Bare())
    assert compat.attention_implementation(Bare()) is None


def test_an_encoder_pickles_after_it_gave_its_hidden_states(arch):
    model, ids = make_learner(arch).model, torch.tensor([[2, 3]])
    model.encoder(ids, output_hidden_states=True)
    assert len(pickle.loads(pickle.dumps(model)).encoder(ids, output_hidden_states=True).hidden_states) == 3


def test_a_fastai_with_another_loop_is_refused(arch, monkeypatch):
    monkeypatch.delattr(Learner, "_backward")
    with pytest.raises(ImportError, match="no _backward. Run: pip install fastai=="):
        make_learner(arch).fit(1)


def two_phases(arch, has_private_names):
    if not has_private_names:
        del DistributedDataParallel._remove_autograd_hooks, AcceleratorState._reset_state
    learn = make_learner(arch)
    with learn.distrib_ctx():
        learn.fine_tune(1, freeze_epochs=1)
    learn.fit(1)  # a hook that was left on a parameter would wait for the other rank
    return weights(learn.model)


def test_several_ranks_without_the_private_names_of_ddp_and_accelerate(arch):
    assert torch.equal(run_ranks(2, two_phases, arch, False)[0], run_ranks(2, two_phases, arch, True)[0])


def after_another_accelerator(arch):
    del AcceleratorState._reset_state
    if Accelerator().num_processes > 1:  # an older accelerate sees the launcher by itself
        return
    with pytest.raises((RuntimeError, ValueError), match="Accelerator"), make_learner(arch).distrib_ctx():
        pass


def test_an_accelerate_that_cannot_be_reset_is_an_error_and_not_two_models(arch):
    run_ranks(2, after_another_accelerator, arch)


def test_no_kernel_comes_from_the_hub(arch):
    model = make_learner(arch).model
    assert not model.encoder.use_kernels
    state = model.__getstate__()
    model.encoder._use_kernels = True  # as in an export of the first release
    earlier = object.__new__(pickle.loads(b"clongdoc_fastai.model\nChunkedClassifier\n."))
    earlier.__setstate__(state)
    assert type(earlier) is type(model) and not earlier.encoder.use_kernels
