"""The papers' summaries of an accuracy matrix. Row t holds the accuracies on stages 0…t after learning stage t."""

from statistics import fmean

Matrix = list[list[float]]


def average_accuracy(matrix: Matrix) -> float:
    """AA*: the mean of the rows' means."""
    return fmean(fmean(row) for row in matrix)


def retained_accuracy(matrix: Matrix) -> float | None:
    """FA*: over every stage but the last, the mean of its accuracies after later stages. Higher is better."""
    columns = [fmean(row[stage] for row in matrix[stage + 1 :]) for stage in range(len(matrix) - 1)]
    return fmean(columns) if columns else None


def final_accuracy(matrix: Matrix) -> float:
    return fmean(matrix[-1])


def forgetting(matrix: Matrix) -> float | None:
    """How far each earlier stage ends below its best, on average. Lower is better."""
    drops = [max(row[stage] for row in matrix[stage:-1]) - matrix[-1][stage] for stage in range(len(matrix) - 1)]
    return fmean(drops) if drops else None


METRICS = {"aa": average_accuracy, "fa": retained_accuracy, "final": final_accuracy, "forgetting": forgetting}
