"""Interatomic potentials, from `init` through training to the ASE calculator."""

import subprocess
import sys

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.calculators.fd import calculate_numerical_forces
from ase.calculators.morse import MorsePotential
from ase.calculators.singlepoint import SinglePointCalculator
from ase.md.verlet import VelocityVerlet

import gnnspec
from gnnspec.data import DataError
from gnnspec.errors import InputError
from gnnspec.inference.calculator import Calculator
from gnnspec.inference.predict import Predictions
from gnnspec.kernels.policy import force_kernels
from gnnspec.tools.scaffold import generate_spec
from tests.support.backends import compile_text

# A total is about -3e6 eV, where adjacent float32 values are 0.25 eV apart.
REFERENCE_ENERGIES = {"H": -13.6057, "Au": -1_000_000.123}
TETRAHEDRON = np.array([[0, 0, 0], [1, 1, 0], [1, 0, 1], [0, 1, 1]]) * 1.1


def make_cluster(rng):
    symbols = rng.choice(list(REFERENCE_ENERGIES), 4, p=[0.3, 0.7])
    atoms = Atoms(symbols, TETRAHEDRON + rng.normal(0, 0.08, (4, 3)))
    morse = MorsePotential(epsilon=0.3, r0=1.55, rho0=3)
    energy = morse.get_potential_energy(atoms) + sum(map(REFERENCE_ENERGIES.get, symbols))
    atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=morse.get_forces(atoms))
    return atoms


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("potential"), np.random.default_rng(0)
    (path / "data").mkdir()
    for split, count in {"train": 64, "valid": 8, "test": 8}.items():
        ase.io.write(path / "data" / f"{split}.xyz", [make_cluster(rng) for _ in range(count)])
    spec = generate_spec(path / "data", ["energy", "forces"]).text
    (path / "model.gnn").write_text(spec, encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def run(directory):
    options = {"width": 16, "layers": 2, "epochs": 16, "batch": 8}
    with force_kernels(False):
        return gnnspec.train(
            directory / "model.gnn",
            directory / "data",
            directory / "run",
            quiet=True,
            lr_schedule="cosine(warmup = 1)",
            **options,
        )


@pytest.fixture(scope="module")
def calculator(run, directory):
    return Calculator(directory / "run", threads=1)


@pytest.fixture
def atoms(calculator):
    positions = TETRAHEDRON + np.random.default_rng(1).normal(0, 0.08, (4, 3))
    return Atoms("AuHAuAu", positions, calculator=calculator)


def test_total_energies_keep_float64_precision(run, directory, calculator):
    scores, frames = run.metrics["test"], ase.io.read(directory / "data" / "test.xyz", ":")
    assert scores["energy.mae"] < 0.03 and scores["forces.mae"] < 0.05
    tables = Predictions(directory / "run", directory / "data" / "test.xyz").build_tables()
    assert tables["global"].column_names == ["id", "energy"]
    predicted = np.array(tables["global"]["energy"])
    errors = predicted - [frame.get_potential_energy() for frame in frames]
    assert np.abs(errors).mean() == pytest.approx(scores["energy.mae"], abs=1e-5)
    energies = [calculator.get_potential_energy(frame) for frame in frames]
    np.testing.assert_allclose(energies, predicted, rtol=0, atol=1e-5)
    force_errors = np.vstack([calculator.get_forces(x) - x.get_forces() for x in frames])
    assert np.abs(force_errors).mean() == pytest.approx(scores["forces.mae"], abs=1e-5)


@pytest.mark.parametrize("pbc", [False, True, [True, False, True]])
def test_forces_match_finite_differences(atoms, pbc):
    atoms.cell, atoms.pbc = [[3.9, 0, 0], [0.8, 4.1, 0], [0, 0.5, 4.3]], pbc
    forces = atoms.get_forces()
    assert np.abs(forces).max() > 0.1
    np.testing.assert_allclose(forces, calculate_numerical_forces(atoms, 3e-3), atol=1e-3)


def test_potential_is_equivariant_to_isometries_and_permutations(atoms, calculator):
    rotation, order = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0], [2, 0, 3, 1]
    energy, forces = atoms.get_potential_energy(), atoms.get_forces()
    for matrix in (rotation, -rotation):
        moved = Atoms(atoms.numbers[order], atoms.positions[order] @ matrix + [3, -2, 1])
        assert calculator.get_potential_energy(moved) == pytest.approx(energy, rel=0, abs=1e-5)
        np.testing.assert_allclose(calculator.get_forces(moved), forces[order] @ matrix, atol=2e-5)


def test_dynamics_conserve_energy(atoms):
    atoms.set_masses([12] * 4)
    dynamics, energies = VelocityVerlet(atoms, 0.5 * units.fs), []
    dynamics.attach(lambda: energies.append([atoms.get_kinetic_energy(), atoms.get_total_energy()]))
    dynamics.run(150)
    kinetic_range, total_range = np.ptp(energies, axis=0)
    assert kinetic_range > 0.01 and total_range < 0.005 * kinetic_range


def test_calculator_rejects_unknown_elements(calculator):
    with pytest.raises(InputError, match="has `He`, but the model was trained on `Au`, `H`"):
        calculator.get_forces(Atoms("HHe", TETRAHEDRON[:2]))


def test_calculator_runs_an_onnx_file_without_torch(atoms, directory):
    script = f"""import sys, ase
from gnnspec.inference.calculator import Calculator
atoms = ase.Atoms({atoms.numbers.tolist()}, {atoms.positions.tolist()})
print(Calculator(sys.argv[1]).get_potential_energy(atoms), "torch" in sys.modules)"""
    command = [sys.executable, "-c", script, directory / "run" / "model.onnx"]
    energy, has_torch = subprocess.check_output(command, text=True).split()
    assert float(energy) == pytest.approx(atoms.get_potential_energy(), rel=0, abs=1e-5)
    assert has_torch == "False"


def test_init_lists_candidates_for_unknown_target(directory):
    with pytest.raises(DataError, match="the candidates are `energy`, `forces`"):
        generate_spec(directory / "data", ["dipole"])


@pytest.mark.parametrize(
    "targets",
    [
        "predict atom.force from force\npredict global.energy from energy",
        "predict global.energy from energy",
        "predict atom.force from force",
    ],
)
@pytest.mark.parametrize("force", ["-grad(energy, atom.x)", "grad(-atomic, atom.x)"])
def test_gradient_outputs_are_consistent_with_scaled_energy(tmp_path, targets, force):
    model = compile_text(
        tmp_path,
        f"""graph {{ node atom {{ x: float[3], force: float[3] }} global {{ energy: float }} }}
        model M {{
          atomic = mlp(atom.x, [4, 1], tanh)
          energy = pool(atomic, sum)
          force = {force}
          output energy = energy
          output force = force
          output curvature = grad(force * force, atom.x)
        }}
        train {{ {targets} }}""",
    )
    for buffer in model.buffers():
        buffer.fill_(3)
    x = torch.randn(5, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    with force_kernels(False):
        outputs = model({"atom.x": x, "atom.batch": np.zeros(5, np.int64), "global.count": 1})
    (gradient,) = torch.autograd.grad(outputs["energy"].sum(), x, create_graph=True)
    torch.testing.assert_close(outputs["force"], -gradient)
    torch.testing.assert_close(outputs["curvature"], torch.autograd.grad((gradient**2).sum(), x)[0])
