"""Transformers and Accelerate find `torch_xla` by themselves."""

import copy

import pytest
import torch
from torch.testing import assert_close

import torch_xla.debug.metrics as met


@pytest.fixture
def model():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    return BertForSequenceClassification(BertConfig(vocab_size=20, **sizes))


@pytest.fixture
def examples():
    """The label says whether the first token is even."""
    return [{"input_ids": tokens, "labels": tokens[0] % 2} for tokens in torch.randint(4, (32, 6))]


def test_trainer_fine_tunes_and_resumes_to_the_same_bits(device, model, examples, tmp_path):
    from transformers import Trainer, TrainingArguments

    def trainer():
        options = {"max_steps": 40, "save_steps": 20, "learning_rate": 1e-2, "disable_tqdm": True}
        arguments = TrainingArguments(tmp_path, dataloader_pin_memory=False, report_to=[], **options)
        return Trainer(copy.deepcopy(model), arguments, train_dataset=examples, eval_dataset=examples)

    whole, resumed = trainer(), trainer()
    whole.train()
    assert whole.model.device == device and met.counter_value("xla::embedding") >= 40
    assert set(met.executed_fallback_ops()) <= {"aten::_local_scalar_dense"}
    assert whole.evaluate()["eval_loss"] < 0.2
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-20"))
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_accelerate_follows_eager(device, model, examples):
    from accelerate import Accelerator

    def train(model, optimizer, loader, backward):
        for batch in loader:
            optimizer.zero_grad()
            backward(model(**batch).loss)
            optimizer.step()

    moved, loader = copy.deepcopy(model.eval()), torch.utils.data.DataLoader(examples, batch_size=8)
    train(model, torch.optim.SGD(model.parameters(), lr=0.1), loader, torch.Tensor.backward)
    accelerator = Accelerator()
    train(
        *accelerator.prepare(moved, torch.optim.SGD(moved.parameters(), lr=0.1), loader), accelerator.backward
    )
    assert moved.device == accelerator.device == device
    assert_close(moved.cpu().state_dict(), model.state_dict())
