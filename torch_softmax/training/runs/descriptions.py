"""The description that TensorBoard shows next to each tag's chart."""

_SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}
_INDEX_NOTE = " A name that does not fit is shown as its index, #n. The tables on the Text tab have the full names."
_TAG_DESCRIPTIONS = {
    "loss/train": "Mean loss of the training rows, with the objective's row weights and without the penalty.",
    "loss/val": (
        "Mean loss of the validation rows, with the objective's row weights. In cross-validation, each row is scored "
        "by the model that held it out."
    ),
    "accuracy/train": "Accuracy on a fixed sample of up to 2000 training rows.",
    "accuracy/val": "Accuracy on the validation rows.",
    "objective": "The function that L-BFGS minimises: the training loss plus the penalty.",
    "learning_rate": "Learning rate of the epoch's first update. For L-BFGS, the step size along the search direction.",
    "gradient_norm": "Gradient norm of the epoch's last batch. For L-BFGS, the gradient norm of the objective.",
    "throughput": "Training rows per second.",
    "diverged": "1 at the step at which the run diverged. The results use the weights from before the divergence.",
    "weights": "Red weights raise a class's logit, and blue ones lower it. For SGD, the step counts updates."
    + _INDEX_NOTE,
    "weight_values": "Histogram of the weights, for the features as they are scaled for the solver.",
    "weights_by_feature": "Each weight times its feature's standard deviation, in descending order of magnitude.",
    "sweep": "Each hyperparameter value that was tried, with the validation loss used to select the best value.",
    "status": "The final status of the run.",
}
# In the templates, {} is the name of the split.
_PANEL_TEMPLATES = {  # for the tags <panel>/<split>
    "confusion_matrix": "Number of {} rows with each label and prediction." + _INDEX_NOTE,
    "confident_mistakes": "The misclassified {} rows with the highest predicted probability." + _INDEX_NOTE,
    "per_class_accuracy": "Accuracy on the {} rows of each class.",
}
_METRIC_TEMPLATES = {  # for the tags result/<split>_<metric>
    "accuracy": "Fraction of the {} rows whose label is the most probable class.",
    "top5_accuracy": "Fraction of the {} rows whose label is among the five most probable classes.",
    "balanced_accuracy": "Mean of the per-class accuracies on the {} rows.",
    "log_loss": "Mean of −log ŷ[label] over the {} rows, unweighted.",
    "weighted_log_loss": "Mean of −log ŷ[label] over the {} rows, with the objective's row weights.",
    "calibration_error": "Expected calibration error on the {} rows: the gap between confidence and accuracy.",
}


def get_tag_description(tag: str) -> str:
    """Return the description of `tag`, or an empty string if it has none."""
    if tag in _TAG_DESCRIPTIONS:
        return _TAG_DESCRIPTIONS[tag]
    group, _, name = tag.partition("/")
    split, _, metric = name.partition("_")
    template = _METRIC_TEMPLATES.get(metric) if group == "result" else _PANEL_TEMPLATES.get(group)
    return template.format(_SPLIT_NAMES[split]) if template else ""
