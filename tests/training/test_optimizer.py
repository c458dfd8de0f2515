from copy import deepcopy

import pytest
import torch

from gnnspec import GnnspecError
from gnnspec.core.settings import Adam, Cosine, Plateau, Settings, Sgd, Step, WeightGroup
from gnnspec.training.optimizer import Optimizer, compute_lr_scale

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("options", "reference", "arguments"),
    [
        (Adam(weight_decay=0.1, beta1=0.8), torch.optim.Adam, {"betas": (0.8, 0.999)}),
        (Adam(kind="adamw", weight_decay=0.1), torch.optim.AdamW, {}),
        # Before the first `begin_step`, the eigenbases are the identity.
        (Adam(kind="soap", weight_decay=0.1), torch.optim.AdamW, {}),
        (Sgd(weight_decay=0.1, momentum=0.9), torch.optim.SGD, {"momentum": 0.9}),
    ],
)
def test_groups_and_clipping_match_torch_optim(options, reference, arguments):
    torch.manual_seed(0)
    actual_model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 1))
    reference_model, x = deepcopy(actual_model), torch.randn(9, 3)
    group = WeightGroup(pattern="1.*", weight_decay=0.5, lr=0.2)
    optimizer = Optimizer(actual_model, Settings(optimizer=options, groups=(group,), clip=0.3), CPU)
    optimizer.begin_epoch(lr_scale=0.5)
    groups = [
        {"params": reference_model[0].parameters(), "lr": 0.005, "weight_decay": 0.1},
        {"params": reference_model[1].parameters(), "lr": 0.1, "weight_decay": 0.5},
    ]
    expected = reference(groups, **arguments)
    for _ in range(8):
        for model in (actual_model, reference_model):
            model(x).square().sum().backward()
        optimizer.step(torch.zeros(()))
        optimizer.clear_gradients()
        torch.nn.utils.clip_grad_norm_(reference_model.parameters(), 0.3)
        expected.step()
        expected.zero_grad()
    torch.testing.assert_close(actual_model.state_dict(), reference_model.state_dict())


def test_soap_matches_reference_with_unrotated_first_moment():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 3, bias=False).double()
    optimizer = Optimizer(model, Settings(optimizer=Adam(kind="soap", lr=0.125)), CPU)
    expected, left, right = model.weight.detach().clone(), *torch.eye(3).double().expand(2, 3, 3)
    mean, square, row_covariance, column_covariance = torch.zeros(4, 3, 3).double()
    for step, gradient in enumerate(torch.randn(22, 3, 3).double()):
        optimizer.begin_step(step)
        model.weight.grad = gradient.clone()
        optimizer.step(torch.zeros(()))

        if step in (1, 2, 4, 8, 10, 20):
            bases = [torch.linalg.eigh(x)[1] for x in (row_covariance, column_covariance)]
            square = (bases[0].T @ left) ** 2 @ square @ (right.T @ bases[1]) ** 2
            left, right = bases
            row_covariance, column_covariance = 0.6 * row_covariance, 0.6 * column_covariance
        row_covariance += gradient @ gradient.T
        column_covariance += gradient.T @ gradient
        mean = 0.9 * mean + 0.1 * gradient
        square = 0.999 * square + 0.001 * (left.T @ gradient @ right) ** 2
        deviation = (square / (1 - 0.999 ** (step + 1))).sqrt() + 1e-8
        update = left.T @ mean @ right / (1 - 0.9 ** (step + 1)) / deviation
        expected -= 0.125 * left @ update @ right.T
    torch.testing.assert_close(model.weight.detach(), expected)


def test_soap_preserves_embeddings_of_unseen_classes():
    torch.manual_seed(0)
    model = torch.nn.Embedding(9, 2)
    initial_weight = model.weight.detach().clone()
    optimizer = Optimizer(model, Settings(optimizer=Adam(kind="soap")), CPU)
    for step in range(4):
        optimizer.begin_step(step)
        optimizer.clear_gradients()
        model(torch.arange(0, 9, 2)).square().sum().backward()
        optimizer.step(torch.zeros(()))
    assert (model.weight != initial_weight).any(1).tolist() == [True, False] * 4 + [True]


def run_step(model, optimizer, x):
    optimizer.clear_gradients()
    model(torch.tensor([x])).sum().backward(optimizer.loss_scale)
    optimizer.step(torch.ones(()))


@pytest.mark.parametrize("options", [Adam(), Adam(kind="soap", weight_decay=0.1), Sgd()])
def test_non_finite_gradient_skips_the_rest_of_the_epoch(options):
    model = torch.nn.Linear(1, 2)
    optimizer = Optimizer(model, Settings(optimizer=options), CPU)
    run_step(model, optimizer, 1.0)
    expected = deepcopy((model.state_dict(), optimizer.state))
    run_step(model, optimizer, torch.inf)
    run_step(model, optimizer, 1.0)
    torch.testing.assert_close((model.state_dict(), optimizer.state), expected, rtol=0, atol=0)
    assert optimizer.totals.tolist() == [3, 2]


def test_loss_scale_halves_on_overflow_and_fails_at_one():
    model = torch.nn.Linear(1, 1)
    initial_weight = model.weight.item()
    optimizer = Optimizer(model, Settings(optimizer=Sgd(lr=0.5), precision="float16"), CPU)
    run_step(model, optimizer, torch.inf)
    run_step(model, optimizer, 3.0)
    assert model.weight.item() == pytest.approx(initial_weight - 1.5)
    assert (optimizer.loss_scale, optimizer.totals[1]) == (2048, 0)
    for _ in range(12):
        run_step(model, optimizer, torch.inf)
    assert optimizer.totals[1] == 1


def test_unmatched_group_error_lists_weights():
    with pytest.raises(GnnspecError, match=r"(?s)matches no weight.*weight, bias"):
        Optimizer(torch.nn.Linear(1, 1), Settings(groups=(WeightGroup(pattern="conv*"),)), CPU)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (None, [1, 1, 1, 1, 1]),
        (Cosine(warmup=2), [0.5, 1, 1, 0.75, 0.25]),
        (Step(every=2, factor=0.1), [1, 1, 0.1, 0.1, 0.01]),
        (Plateau(patience=2), [1, 1, 0.5, 0.5, 0.25]),
    ],
)
def test_lr_schedules_without_validation_improvement(schedule, expected):
    settings, scales = Settings(epochs=5, lr_schedule=schedule), [1.0]
    for epoch in range(1, 6):
        scales.append(compute_lr_scale(settings, epoch, scales[-1], epochs_since_best=epoch - 1))
    assert scales[1:] == pytest.approx(expected)
