"""Measures energy conservation in constant-energy dynamics with a trained potential, in eV and Å.

python -m benchmarks.dynamics RUN FILE.xyz [--steps 2000]
"""

import argparse
import time
from pathlib import Path

import ase.io
import numpy as np
from ase import units
from ase.md.verlet import VelocityVerlet

from gnnspec.inference.calculator import Calculator


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run directory or its ONNX file")
    parser.add_argument("structures", type=Path, help="the first frame is the initial state")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--femtoseconds", type=float, default=0.5, help="the time step")
    parser.add_argument("--kelvin", type=float, default=300, help="the initial temperature")
    arguments = parser.parse_args()

    atoms = ase.io.read(arguments.structures, 0)
    atoms.calc = Calculator(arguments.run, threads=1)
    momentum_std = np.sqrt(atoms.get_masses() * units.kB * arguments.kelvin)
    atoms.set_momenta(np.random.default_rng(0).normal(size=(len(atoms), 3)) * momentum_std[:, None])
    dynamics, energies = VelocityVerlet(atoms, arguments.femtoseconds * units.fs), []
    dynamics.attach(lambda: energies.append([atoms.get_kinetic_energy(), atoms.get_total_energy()]))
    start = time.perf_counter()
    dynamics.run(arguments.steps)
    step_milliseconds = 1000 * (time.perf_counter() - start) / arguments.steps

    kinetic, total = 1000 * np.array(energies).T
    drift = np.polyfit(np.linspace(0, 1, len(total)), total - total[0], 1)[0]
    print(f"{len(atoms)} atoms, {arguments.steps} steps, {step_milliseconds:.2f} ms per step")
    print(f"standard deviation: kinetic {kinetic.std():.1f} meV, total {total.std():.2f} meV")
    print(f"linear drift of the total over the run: {drift:.3f} meV")


if __name__ == "__main__":
    main()
