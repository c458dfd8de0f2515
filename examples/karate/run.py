"""From a spec to a trained ONNX file to predictions, on Zachary's karate club.

The graph comes from NetworkX. It was observed and labelled by Wayne Zachary, "An Information Flow
Model for Conflict and Fission in Small Groups", Journal of Anthropological Research 33 (1977).
"""

import argparse
from pathlib import Path

import networkx as nx

import gnnspec
from gnnspec.inference.predict import Predictions

LEADERS = (0, 33)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("runs/karate"))
    parser.add_argument("--overwrite", action="store_true", help="replace an existing run")
    options = parser.parse_args()
    spec = Path(__file__).with_name("karate.gnn")
    run_directory, overwrite = options.output, options.overwrite

    # The training split is the two leaders. All other members are in the test split.
    club = nx.karate_club_graph()
    for member, attributes in club.nodes(data=True):
        attributes["split"] = "train" if member in LEADERS else "test"
    # With `resume`, a completed run with the same configuration is reused without retraining.
    run = gnnspec.train(spec, club, run_directory, resume=not overwrite, overwrite=overwrite)

    print(f"\n{'member':>6}  {'predicted':<9}  {'probability':>11}  actual")
    for row in Predictions(run_directory / "model.onnx", club).build_tables()["member"].to_pylist():
        predicted, actual = row["club"], club.nodes[row["id"]]["club"]
        mark = "" if predicted == actual else "  (missed)"
        probability = row[f"club_p_{predicted}"]
        print(f"{row['id']:>6}  {predicted:<9}  {probability:>11.0%}  {actual}{mark}")
    accuracy = run.metrics["test"]["accuracy"]
    print(f"\nAccuracy on the {len(club) - len(LEADERS)} held-out members: {accuracy:.0%}")
    print(f"Model:  {run_directory / 'model.onnx'}\nReport: {run_directory / 'report.html'}")


if __name__ == "__main__":
    main()
