"""Transformers' Trainer, Accelerate and safetensors, after `import wick.integrations`."""

import pytest
import safetensors.torch
import torch
from accelerate import Accelerator
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

import wick


def executions():
    return wick.metrics.counters()["executions"]


def flat(model):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


def train(folder, device="cpu", dropout=0.1, checkpoint=None, **options):
    torch.manual_seed(0)
    data = [{"input_ids": torch.randint(0, 50, (8,)), "labels": i % 2} for i in range(32)]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = BertConfig(
        vocab_size=50, **sizes, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout
    )
    model = BertForSequenceClassification(config).to(device)
    quiet = {"report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    args = TrainingArguments(
        folder, max_steps=4, save_steps=2, learning_rate=0.1, optim="sgd", **quiet, **options
    )
    Trainer(model, args, train_dataset=data).train(resume_from_checkpoint=checkpoint)
    return model


def test_trainer_trains_each_model_where_it_is(tmp_path, device):
    model = train(tmp_path, device, dropout=0)
    assert model.device == device
    assert wick.metrics.fallbacks() == {}
    wick.metrics.reset()
    torch.testing.assert_close(flat(model), flat(train(tmp_path, dropout=0)))
    assert train(tmp_path, device, use_cpu=True).device.type == "cpu"


def test_the_environment_can_choose_the_device_and_bfloat16_works_there(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "wick")
    exact, rounded = (train(tmp_path, dropout=0, bf16=bf16) for bf16 in (False, True))
    assert exact.device.type == rounded.device.type == "wick"
    assert 0 < (flat(exact) - flat(rounded)).abs().max() < 0.01


@pytest.mark.parametrize("front_end", ["device", "compile"])
def test_a_resumed_trainer_ends_with_the_same_bits(tmp_path, device, front_end, fresh_dynamo):
    options = {"device": device} if front_end == "device" else {"torch_compile_backend": "wick"}
    whole = flat(train(tmp_path, **options))
    assert executions() >= 4
    assert torch.equal(whole, flat(train(tmp_path, checkpoint=str(tmp_path / "checkpoint-2"), **options)))


@pytest.mark.parametrize("front_end", ["device", "compile"])
def test_accelerate_resumes_with_the_same_bits(tmp_path, device, front_end, fresh_dynamo):
    model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(), torch.nn.Linear(16, 1))
    accelerator = Accelerator(dynamo_backend="wick" if front_end == "compile" else "no")
    model.to(device if front_end == "device" else "cpu")
    loader = torch.utils.data.DataLoader(torch.randn(12, 4), 4)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)
    assert (accelerator.device == device) == (front_end == "device")

    def epoch():
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
        return flat(model)

    first = epoch()
    accelerator.save_state(tmp_path)
    second = epoch()
    accelerator.load_state(tmp_path)
    assert torch.equal(epoch(), second)
    assert not torch.equal(first, second)
    assert executions() >= 9


def test_safetensors_loads_onto_the_device(tmp_path, device):
    tensors, path = {"a": torch.randn(3, 4), "b": torch.arange(5)}, tmp_path / "some.safetensors"
    safetensors.torch.save_file(tensors, path, {"key": "value"})
    for name in ("wick", device, "cpu"):
        loaded = safetensors.torch.load_file(path, device=name)
        assert {tensor.device.type for tensor in loaded.values()} == {torch.device(name).type}
        torch.testing.assert_close(loaded, tensors, check_device=False, rtol=0, atol=0)
    with safetensors.safe_open(path, framework="pt", device="wick") as file:
        assert isinstance(file, safetensors.safe_open)
        assert (file.metadata(), file.get_slice("a").get_shape()) == ({"key": "value"}, [3, 4])
        rows = file.get_slice("a")[1:]
    assert rows.device == device
    assert torch.equal(rows.cpu(), tensors["a"][1:])
