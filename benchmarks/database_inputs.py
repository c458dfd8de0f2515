"""Generated databases: a motor-racing league with camelCase keys, and a shop of any size."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

_NULL = "\\N"


def _write_csv(path: Path, columns: dict[str, Any]) -> None:
    rows = zip(*columns.values(), strict=True)
    lines = [",".join(columns), *(",".join(map(str, row)) for row in rows)]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def write_racing_database(
    directory: Path, race_count: int = 600, driver_count: int = 24, seed: int = 0
) -> None:
    """Write ten tables to `directory/database`, and a task file with several labels beside it.

    Only `races` has a date. `position` is a driver's mean position in the next three races, `top`
    is whether that is in the best third, `retires` is whether one of them is not finished, and
    `coin` is random. `last_ten` and `last_ten_retired` are the baselines. The data drifts: seasons
    get longer, retirements rarer and points larger, and some columns start late.
    """
    rng, tables = np.random.default_rng(seed), {}
    progress = np.linspace(0, 1, race_count)
    season_days = (rng.integers(7, 22, race_count) * (2 - progress)).astype(int).cumsum()
    dates = np.datetime64("1962-03-04") + (season_days + season_days // 240 * 125).astype("m8[D]")
    # Each car gets a new driver every 60 races on average, and driver skill is time-varying.
    changes = rng.random((race_count, driver_count)) < 1 / 60
    changes[0] = True
    drivers = changes.T.cumsum().reshape(driver_count, race_count).T
    skill = rng.normal(size=drivers.max() + 1)[drivers]
    drift = np.zeros(driver_count)
    for race in range(race_count):
        drift = 0.97 * np.where(changes[race], 0, drift) + rng.normal(0, 0.15, driver_count)
        skill[race] += drift

    def rank_drivers(noise: float, penalty: Any = 0) -> np.ndarray:
        return (skill + penalty + rng.normal(0, noise, skill.shape)).argsort().argsort() + 1

    def blank_cells(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return np.where(mask, _NULL, values.astype(str))

    retired = rng.random(skill.shape) < 1 / (1 + np.exp(2 * progress[:, None] - 0.6 * skill))
    positions, race_ids = rank_drivers(0.8, 10 * retired), np.arange(1, race_count + 1)
    row_count, years = positions.size, dates.astype("datetime64[Y]").astype(int) + 1970
    row_ids, is_retired = np.arange(1, row_count + 1), retired.ravel()
    points = np.maximum(7 - positions, 0) * np.where(progress < 0.85, 1, 4)[:, None]
    season_points = (
        points.cumsum(axis=0) - (points.cumsum(axis=0) - points)[years.searchsorted(years)]
    )
    row_progress = progress.repeat(driver_count)
    teams = np.tile(np.arange(driver_count) // 2 + 1, race_count)
    entries = {"raceId": race_ids.repeat(driver_count), "driverId": drivers.ravel()}
    driver_ids, team_ids = np.unique(drivers), np.unique(teams)
    tables["circuits"] = {"circuitId": range(1, 21), "alt": rng.integers(0, 900, 20)}
    tables["status"] = {"statusId": [1, 2], "status": ["Finished", "Engine"]}
    tables["constructors"] = {"constructorId": team_ids, "name": [f"t{x}" for x in team_ids]}
    tables["drivers"] = {
        "driverId": driver_ids,
        "number": blank_cells(driver_ids % 99, rng.random(len(driver_ids)) < 0.8),
        "dob": np.datetime64("1930-01-01") + rng.integers(0, 9000, len(driver_ids)).astype("m8[D]"),
        "nationality": rng.choice(["British", "Italian", "French"], len(driver_ids)),
    }
    tables["races"] = {
        "raceId": race_ids,
        "year": years,
        "circuitId": rng.integers(1, 21, race_count),
        "date": dates,
        "time": np.where(race_ids < race_count / 2, _NULL, "14:00:00"),
        "fp1_date": blank_cells(dates - np.timedelta64(2, "D"), race_ids < 0.9 * race_count),
    }
    tables["results"] = {
        "resultId": row_ids,
        **entries,
        "constructorId": teams,
        "position": blank_cells(positions.ravel(), is_retired),
        "grid": rank_drivers(1.5).ravel(),
        "positionOrder": positions.ravel(),
        "points": points.ravel(),
        "laps": np.where(is_retired, rng.integers(60, size=row_count), 60),
        "fastestLap": blank_cells(rng.integers(2, 60, row_count), row_progress < 0.69),
        "rank": blank_cells(rank_drivers(2).ravel(), row_progress < 0.69),
        "time": np.where(is_retired, _NULL, "1:34:50.616"),
        "statusId": is_retired + 1,
    }
    qualifying = {"qualifyId": row_ids, **entries, "position": rank_drivers(2).ravel()}
    tables["qualifying"] = {name: x[row_progress > 0.6] for name, x in qualifying.items()}
    tables["driver_standings"] = {
        "driverStandingsId": row_ids,
        **entries,
        "points": season_points.ravel(),
        "position": (-season_points).argsort().argsort().ravel() + 1,
    }
    sprint_rows = slice(-5 * driver_count, None)
    tables["sprint_results"] = {
        "resultId": row_ids[: 5 * driver_count],
        **{name: values[sprint_rows] for name, values in entries.items()},
        "points": rng.integers(0, 9, 5 * driver_count),
    }
    tables["constructor_standings"] = {
        "constructorStandingsId": row_ids[: row_count // 2],
        "raceId": entries["raceId"][::2],
        "constructorId": teams[::2],
        "points": rng.integers(0, 50, row_count // 2),
    }
    for name, columns in tables.items():
        _write_csv(directory / "database" / f"{name}.csv", columns)

    rows = []
    for race in range(3, race_count - 3, 3):
        split = (
            "train" if race < 0.7 * race_count else "val" if race < 0.85 * race_count else "test"
        )
        for seat in np.flatnonzero(drivers[race] == drivers[race + 3]):
            history = np.flatnonzero(drivers[: race + 1, seat] == drivers[race, seat])[-10:]
            baselines = positions[history, seat].mean(), retired[history, seat].mean()
            retires = int(retired[race + 1 : race + 4, seat].any())
            position = positions[race + 1 : race + 4, seat].mean()
            labels = position, int(position <= driver_count / 3), retires, rng.integers(2)
            rows.append((drivers[race, seat], dates[race], *labels, *baselines, split))
    names = (
        "driverId",
        "date",
        "position",
        "top",
        "retires",
        "coin",
        "last_ten",
        "last_ten_retired",
        "split",
    )
    _write_csv(directory / "task.csv", dict(zip(names, zip(*rows, strict=True), strict=True)))


def write_shop_database(directory: Path, row_count: int, seed: int = 0) -> None:
    """Write about `row_count` rows of customers, products, orders and lines, and a task file."""
    rng, database = np.random.default_rng(seed), directory / "database"
    database.mkdir(parents=True, exist_ok=True)
    customer_count, product_count = row_count // 100, row_count // 1000
    order_count, line_count = row_count // 5, row_count * 4 // 5
    rates = rng.gamma(1, size=customer_count)
    buyers = rng.choice(customer_count, order_count, p=rates / rates.sum())
    start, seconds = np.datetime64("2020-01-01", "s"), rng.integers(730 * 86_400, size=order_count)
    tables = {
        "customers": {"customer_id": np.arange(customer_count), "age": rng.random(customer_count)},
        "products": {"product_id": np.arange(product_count), "price": rng.random(product_count)},
        "orders": {
            "order_id": np.arange(order_count),
            "customer_id": buyers,
            "order_date": start + seconds.astype("m8[s]"),
        },
        "order_lines": {
            "order_id": rng.integers(order_count, size=line_count),
            "product_id": rng.integers(product_count, size=line_count),
            "quantity": rng.integers(1, 10, line_count),
        },
    }
    for name, columns in tables.items():
        parquet.write_table(pa.table(columns), database / f"{name}.parquet")
    days = np.array([600, 630, 660, 690])
    buys = [
        np.isin(np.arange(customer_count), buyers[(seconds - 1) // (30 * 86_400) == day // 30])
        for day in days
    ]
    task = {
        "customer_id": np.tile(np.arange(customer_count), len(days)),
        "time": (start + days.astype("m8[D]")).repeat(customer_count),
        "buys": np.concatenate(buys),
    }
    parquet.write_table(pa.table(task), directory / "task.parquet")
