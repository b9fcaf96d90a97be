"""One real job in each library that `make libraries` installs, against the same job in eager."""

import importlib

import numpy
import pytest
import torch
from torch import nn

import wick

pytestmark = pytest.mark.slow


def executions():
    return wick.metrics.counters()["executions"]


def flat(model):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


def fit_digits(lightning, folder, front_end, dropout, checkpoint=None, **options):
    from sklearn.datasets import load_digits

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(dropout), nn.Linear(64, 10))
            self.dtypes = set()

        def training_step(self, batch, _):
            logits = self.layers(batch[0])
            self.dtypes.add(logits.dtype)
            return nn.functional.cross_entropy(logits, batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    data = torch.utils.data.TensorDataset(images.float() / 16, labels)
    model = Classifier()
    if front_end == "compile":
        model.layers.compile(backend="wick")
    trainer = lightning.Trainer(
        accelerator="wick" if front_end == "device" else "cpu",
        max_epochs=3,
        callbacks=lightning.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        logger=False,
        enable_progress_bar=False,
        **options,
    )
    trainer.fit(
        model, torch.utils.data.DataLoader(data, 128, shuffle=True, drop_last=True), ckpt_path=checkpoint
    )
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("front_end", ["device", "compile"])
def test_lightning_trains_as_eager_and_resumes_with_the_same_bits(tmp_path, package, front_end, fresh_dynamo):
    lightning = importlib.import_module(package)
    ours, eager = (flat(fit_digits(lightning, tmp_path / name, name, 0)) for name in (front_end, "eager"))
    assert executions() >= 42
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=1e-4)
    whole = fit_digits(lightning, tmp_path / "whole", front_end, 0.2)
    resumed = fit_digits(lightning, tmp_path / "resumed", front_end, 0.2, tmp_path / "whole/epoch=0.ckpt")
    assert torch.equal(flat(whole), flat(resumed))


@pytest.mark.filterwarnings("ignore")
def test_lightning_autocasts_on_the_device_and_fabric_takes_it(tmp_path, device):
    import lightning

    model = fit_digits(lightning.pytorch, tmp_path, "device", 0, precision="bf16-mixed", max_steps=2)
    assert model.dtypes == {torch.bfloat16}
    fabric = lightning.Fabric(accelerator="wick")
    assert fabric.setup(nn.Linear(2, 2))(fabric.to_device(torch.ones(2))).device == fabric.device == device
    with pytest.raises(ValueError, match="one device"):
        lightning.Trainer(accelerator="wick", devices=2)


def test_sentence_transformers_embeds_as_eager(device):
    from sentence_transformers import SentenceTransformer

    sentences = ["The cat sleeps.", "A kitten is taking a nap on the sofa.", "Interest rates rose again."]
    name = "sentence-transformers/all-MiniLM-L6-v2"
    ours, eager = (SentenceTransformer(name, device=each).encode(sentences) for each in (device, "cpu"))
    assert (executions() > 0, wick.metrics.fallbacks()) == (True, {})
    numpy.testing.assert_allclose(ours, eager, atol=1e-5)


def test_a_diffusers_pipeline_is_seeded_in_either_way(device):
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    unet = UNet2DModel(16, block_out_channels=(32, 32), layers_per_block=1, **blocks)
    pipeline = DDIMPipeline(unet, DDIMScheduler())

    def draw(generator):
        return pipeline(generator=generator, num_inference_steps=3, eta=0.5, output_type="np").images

    eager = draw(torch.Generator().manual_seed(1))
    pipeline.to(device)
    numpy.testing.assert_allclose(draw(torch.Generator().manual_seed(1)), eager, atol=2e-3)
    first, again, other = (draw(torch.Generator(pipeline.device).manual_seed(seed)) for seed in (1, 1, 2))
    assert numpy.array_equal(first, again)
    assert not numpy.array_equal(first, other)
    assert executions() > 0


@pytest.mark.filterwarnings("ignore")
def test_stable_baselines_learns_to_balance_a_pole(tmp_path, device):
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy

    agent = PPO("MlpPolicy", "CartPole-v1", n_steps=512, seed=0, device=device).learn(4096)
    assert agent.device == device
    agent.save(tmp_path / "agent")
    reward, _ = evaluate_policy(PPO.load(tmp_path / "agent", device="cpu"), agent.get_env(), 5)
    assert reward > 100  # an untrained policy gets about 20


def test_geometric_trains_as_eager(device):
    from torch_geometric.datasets import KarateClub
    from torch_geometric.nn import GAT, GCN

    def train(kind, where):
        torch.manual_seed(0)
        graph, model = KarateClub()[0].to(where), kind(34, 16, 2, 4).to(where)
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(20):
            optimizer.zero_grad()
            logits = model(graph.x, graph.edge_index)
            nn.functional.cross_entropy(logits[graph.train_mask], graph.y[graph.train_mask]).backward()
            optimizer.step()
        return flat(model)

    for kind in (GCN, GAT):
        torch.testing.assert_close(train(kind, device), train(kind, "cpu"), atol=1e-4, rtol=1e-4)
    assert executions() >= 40
