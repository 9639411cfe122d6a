from copy import deepcopy

import pytest
import torch

from rlhf.config.schema import LearnerConfig, TrainConfig
from rlhf.engine.plain import PlainEngine
from tests.helpers import CPU


@pytest.mark.parametrize("loss_scale", [1.0, 4096.0])
@pytest.mark.parametrize("limit", [0.01, 1000.0], ids=["clipped", "not clipped"])
def test_the_fused_step_equals_torchs_clipping_and_adamw(limit, loss_scale):
    torch.manual_seed(0)
    plain = torch.nn.Linear(5, 3)
    engine = PlainEngine(TrainConfig(max_grad_norm=limit), CPU, torch.float32)
    engine.loss_scale.value = loss_scale
    learner = engine.learner(deepcopy(plain), LearnerConfig(weight_decay=0.1), ema_decay=0.9)
    groups = [{"params": [plain.weight], "weight_decay": 0.1}, {"params": [plain.bias], "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=0.1, betas=(0.9, 0.95), eps=1e-6, foreach=False)
    averages = {name: weight.detach().clone() for name, weight in plain.named_parameters()}
    for rows in torch.randn(4, 7, 5):
        learner.backward(learner(rows).square().sum())
        plain(rows).square().sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), limit)
        assert learner.step(0.1) == pytest.approx(float(norm), rel=1e-5)
        optimizer.step()
        optimizer.zero_grad()
        for name, weight in plain.named_parameters():
            averages[name] = 0.9 * averages[name] + 0.1 * weight.detach()
            expected = {"weight": weight, "ema": averages[name], **optimizer.state[weight]}
            for field in learner.fields:
                torch.testing.assert_close(learner.read(name, field), expected[field], atol=1e-7, rtol=1e-4)
