"""The ResNet examples: published weights, and training."""

import re

import numpy as np
import pytest
import safetensors.numpy
from resnet import resnet18
from support.processes import ROOT, output_of

import graph
from graph import Builder


def logits_in_pytorch(path, images):
    torch = pytest.importorskip("torch")
    f = torch.nn.functional
    w = {name: torch.tensor(x) for name, x in safetensors.numpy.load_file(path).items()}

    def layer(x, conv, norm, stride=1):
        kernel = w[f"{conv}.weight"]
        vectors = (
            w[f"{norm}.{field}"] for field in ("running_mean", "running_var", "weight", "bias")
        )
        return f.batch_norm(f.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2), *vectors)

    x = f.max_pool2d(layer(torch.tensor(images), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for name in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        stride = 2 if f"{name}.downsample.0.weight" in w else 1
        y = layer(x, f"{name}.conv1", f"{name}.bn1", stride).relu()
        if stride == 2:
            x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
        x = (x + layer(y, f"{name}.conv2", f"{name}.bn2")).relu()
    return f.linear(x.mean((2, 3)), w["fc.weight"], w["fc.bias"]).numpy()


@pytest.mark.download
def test_published_weights_give_pytorchs_logits():
    hub, datasets = map(pytest.importorskip, ("huggingface_hub", "sklearn.datasets"))
    path = hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    photos = np.array(datasets.load_sample_images().images)[:, 101:325, 208:432] / 255
    photos = (photos - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    images = photos.transpose(0, 3, 1, 2).astype("float32")

    b = Builder()
    g = b.build(resnet18()(b.input("images")))
    graph.load(path, g)
    g.training = False
    logits = g.compile()(images)
    np.testing.assert_allclose(logits, logits_in_pytorch(path, images), 0, 1e-4)
    np.testing.assert_array_equal(g.forward(images[1:]), logits[1:])


def test_the_digits_are_learned():
    pytest.importorskip("sklearn")
    printed = output_of(ROOT / "examples/train_resnet.py")
    assert float(re.findall(r"held-out accuracy (\S+)%", printed)[-1]) >= 97
