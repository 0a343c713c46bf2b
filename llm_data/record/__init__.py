"""The record: ``Trajectories``, its three parts, and the padded forms that it converts to."""
