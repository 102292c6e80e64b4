"""The side that faces clients. It knows the models only by their cards."""
