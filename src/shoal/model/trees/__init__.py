"""ONNX's three tree operators in one form, and what that form means."""

OPERATORS = ("TreeEnsembleClassifier", "TreeEnsembleRegressor", "TreeEnsemble")
