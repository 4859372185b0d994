"""Synthetic checkpoints in the formats of other projects."""

import pickle
import sys
from contextlib import contextmanager
from hashlib import sha1
from types import ModuleType
from unittest.mock import patch

import torch
from torch import nn

from multibox.importing.layer_names import translate_key
from multibox.importing.projects import PROJECTS
from multibox.models.registry import build_uninitialized_network, create_card


def make_zero_state_dict(project_name, class_count, variant=None):
    """Return zeros under a project's key names. Each tensor stores one value, so files are tiny."""
    project = next(project for project in PROJECTS if project.name == project_name)
    card = create_card(project.arch, [str(index) for index in range(class_count)], variant=variant)
    state = {}
    for key, tensor in build_uninitialized_network(card).state_dict().items():
        for source, target in project.layers.items():
            name = source + key.removeprefix(target)
            if f"{key}.".startswith(f"{target}.") and translate_key(name, project.layers) == key:
                state[name] = torch.zeros(()).expand(tensor.shape)
    return state


def save_as_jittor(arrays, path):
    body = pickle.dumps(arrays, protocol=4)
    path.write_bytes(body + sha1(body).digest() + b"HCAJSLHD")


@contextmanager
def _install_tutorial_module():
    module = ModuleType("model")
    for name in ("SSD300", "VGGBase", "AuxiliaryConvolutions", "PredictionConvolutions"):
        setattr(module, name, type(name, (nn.Module,), {"__module__": "model"}))
    with patch.dict(sys.modules, model=module):
        yield module


def save_as_sgrvinod(state, path, priors=None, use_zip=True):
    """Pickle the whole model object and its optimizer, as sgrvinod's tutorial does."""
    with _install_tutorial_module() as module:
        model = module.SSD300()
        model.base = module.VGGBase()
        model.aux_convs = module.AuxiliaryConvolutions()
        model.pred_convs = module.PredictionConvolutions()
        model.base.pool1 = nn.MaxPool2d(2)
        model.priors_cxcy = priors
        for key, tensor in state.items():
            *layers, name = key.split(".")
            parent = model
            for layer in layers:
                if not hasattr(parent, layer):
                    parent.add_module(layer, nn.Conv2d(1, 1, 1))
                parent = getattr(parent, layer)
            setattr(parent, name, nn.Parameter(tensor))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
        optimizer.state[next(model.parameters())]["momentum_buffer"] = torch.zeros(3)
        checkpoint = {"epoch": 231, "model": model, "optimizer": optimizer}
        torch.save(checkpoint, path, _use_new_zipfile_serialization=use_zip)
