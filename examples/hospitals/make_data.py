"""Writes files for three hospitals, each in its own style, and new cases to predict.

The tables are scikit-learn's copy of the Breast Cancer Wisconsin (Diagnostic) data set, by
Wolberg, Street and Mangasarian. The scans are synthetic.
"""

from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer


def write_tables(folder: Path) -> None:
    """Deal the tumours out, and save them as three different systems would."""
    data = load_breast_cancer(as_frame=True)
    table = data.data.assign(diagnosis=data.target_names[data.target])
    table = table.sample(frac=1, random_state=0).rename_axis("patient_id").reset_index()
    new, first, second, third = table[:69], table[69:319], table[319:469], table[469:]
    folder.mkdir(parents=True, exist_ok=True)
    new.drop(columns="diagnosis").to_csv(folder / "new.csv", index=False)
    first.to_csv(folder / "hospital-0.csv", index=False)
    # A European spreadsheet, with a title, and with the columns in another order.
    with (folder / "hospital-1.csv").open("w", encoding="utf-8-sig", newline="\r\n") as file:
        file.write("Pathology export\n\n")
        second = second.iloc[:, ::-1].rename(columns=str.title)
        second.to_csv(file, sep=";", decimal=",", index=False, lineterminator="\n")
    # A clinic that has seen only one of the classes.
    third = third[third.diagnosis == "benign"].assign(diagnosis="BENIGN")
    third.to_csv(folder / "hospital-2.csv", index=False)


def write_scans(folder: Path, patients: int, axes: str, side: int, seed: int) -> None:
    """Write two scans of each patient, who has a lesion on the left or on the right."""
    generator = np.random.default_rng(seed)
    position = np.stack(np.meshgrid(*[np.linspace(-1, 1, side)] * 3, indexing="ij"), axis=-1)
    orientations = nibabel.orientations
    turn = orientations.ornt_transform(*map(orientations.axcodes2ornt, ("RAS", axes)))
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for patient in range(patients):
        diagnosis, x = [("left", -0.5), ("right", 0.5)][patient % 2]
        centre = np.array([x, 0, 0]) + generator.uniform(-0.15, 0.15, 3)
        lesion = np.linalg.norm(position - centre, axis=-1) < 0.35
        for visit in (1, 2):
            voxels = side * (10 * lesion + generator.normal(20, 2, lesion.shape))
            scan = nibabel.Nifti1Image(voxels.astype(np.int16), np.diag([*[160 / side] * 3, 1]))
            name = f"scan-{patient:02}-{visit}.nii.gz"
            scan.as_reoriented(turn).to_filename(folder / name)
            rows.append({"file": name, "patient_id": patient, "diagnosis": diagnosis})
    pd.DataFrame(rows).to_csv(folder / "labels.csv", index=False)


if __name__ == "__main__":
    write_tables(Path("data/tables"))
    # The scanners differ in orientation, resolution and brightness.
    write_scans(Path("data/scans/hospital-0"), 14, "RAS", 16, seed=0)
    write_scans(Path("data/scans/hospital-1"), 12, "LPS", 20, seed=1)
    write_scans(Path("data/scans/hospital-2"), 10, "SLA", 14, seed=2)
    write_scans(Path("data/scans/new"), 4, "LIP", 24, seed=3)
    print(f"The files are in {Path('data').absolute()}")
