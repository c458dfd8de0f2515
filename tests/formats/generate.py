"""Writes the fixtures of the current, unreleased format: `python -m tests.formats.generate`."""

import shutil
from datetime import date, timedelta
from pathlib import Path

import numpy as np

from gnnspec.data import write_tables
from gnnspec.inference.predict import Predictions
from gnnspec.runtime.metadata import FORMAT
from tests.training.projects import Project

TEAMS = """\
use std.attention (GAT)

graph {
  node person { age: float from "Age (years)", office: class, bonus: float, team: class[3] }
  edge knows: person -- person
}

model Teams(width = 8) {
  h = concat(standardize(person.age), person.bonus, embed(person.office, 2), embed(person.id, 2))
  h = relu(batch_norm(GAT(h, knows, width, heads = 2)))
  output scores = linear(h, classes(person.team))
  output position = linear(h, 2) + scores[:2]
}

train {
  predict person.team from scores
  epochs = 5
}
"""
ORDERS = """\
graph {
  node customer at "joined" { joined: float, spend: float }
  edge refers: customer -> customer at "sent" { sent: float }
}

model Orders {
  days = (customer.joined[refers.dst] - refers.sent) / 86400
  output spend = linear(concat(pool(days, mean, to = dst), degree(refers)), 1)
}

train {
  predict customer.spend from spend
  split = time()
  epochs = 5
}
"""
SALES = """\
graph {
  node shop { sales: float[time] }
}

model Sales {
  output next = linear(last(standardize(shop.sales)), 2)
}

train {
  predict shop.sales from next
  window = 3
  epochs = 5
}
"""
SHOP = """\
graph {
  node user from "userId" at none
  node item from "itemId" at none { title: text[4] }
  node sale at "date"
  edge buyer: sale -> user from "userId"
  edge sold: sale -> item from "itemId"
  node task at "time"
  edge subject: task -> user from "userId"
  edge next: task -> item = future(list(sale.itemId), days = 5)
}

model Shop {
  bursts = pool(exp(-age(sale)[sold.src] / 7) * (1 - exp(-gap(sold))), sum, to = dst)
  items = concat(embed(item.id, 2), item.title, bursts)
  output score = linear(concat(items[pairs(next).dst], log(1 + repeats(next))), 1)
}

train {
  predict next from score
  top_k = 3
  epochs = 5
}
"""
ROWS = range(24)


def write_teams(project, rng):
    ids = [f"p{row:02}" for row in ROWS]
    project.write_table(
        "person",
        id=ids,
        office=[["north", "south", ""][row % 3] for row in ROWS],
        bonus=[f"{row}%" for row in ROWS],
        **{"Age (years)": rng.integers(20, 60, len(ROWS))},
    )
    project.write_table("knows", src=ids[1:], dst=[ids[rng.integers(row)] for row in ROWS[1:]])
    project.write_table("labels", id=ids, team=[row % 4 - 1 for row in ROWS])
    project.write_spec(TEAMS)


def write_orders(project, rng):
    dates = [(date(2024, 1, 1) + timedelta(days=row)).strftime("%d/%m/%Y") for row in ROWS]
    spend = [f"${value}.50" for value in rng.integers(5, 90, len(ROWS))]
    project.write_table("customer", id=ROWS, joined=dates, spend=spend)
    sources, targets, days = rng.integers(len(ROWS), size=(3, 90))
    project.write_table("refers", src=sources, dst=targets, sent=[dates[day] for day in days])
    project.write_spec(ORDERS)


def write_sales(project, rng):
    quarters = [f"{year}Q{quarter}" for year in range(2024, 2014, -1) for quarter in (4, 3, 2, 1)]
    east, west = rng.integers(50, 150, (2, len(quarters))).tolist()
    project.write_table("shop", id=["east", "west"])
    project.write_table("sales", quarter=quarters, east=["", *east[1:]], west=west)
    project.write_spec(SALES)


def write_shop(project, rng):
    titles = [f"{colour} {kind}" for colour in ("red", "blue") for kind in ("mug", "cap", "pen")]
    users, items, days = rng.integers([[8], [len(titles)], [30]], size=(3, 90)).tolist()
    dates = [date(2024, 1, 1) + timedelta(days=day) for day in days]
    project.write_table("user", userId=range(8))
    project.write_table("item", itemId=range(len(titles)), title=titles)
    project.write_table("sale", userId=users, itemId=items, date=dates)
    project.write_spec(SHOP)


def generate_fixtures(directory):
    shutil.rmtree(directory, ignore_errors=True)
    for name, write_project in (
        ("", write_teams),
        ("orders", write_orders),
        ("sales", write_sales),
        ("shop", write_shop),
    ):
        project = Project(directory / name)
        write_project(project, np.random.default_rng(0))
        project.train()
        project.spec.unlink()
        tables = Predictions(project.run, project.data).build_tables()
        write_tables(tables, project.root / "predictions.csv")


if __name__ == "__main__":
    generate_fixtures(Path(__file__).parent / str(FORMAT))
