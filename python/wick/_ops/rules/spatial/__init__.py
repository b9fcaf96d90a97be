"""Ops over the windows of images and volumes."""
