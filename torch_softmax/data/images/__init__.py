"""Readers of images: files, directories, in-memory images and torchvision datasets."""
