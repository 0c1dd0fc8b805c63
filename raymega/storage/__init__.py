"""Files on disks and in object stores: paths, retries, text, and raymega's own small JSON files."""

from raymega.storage.paths import storage_path

place = storage_path  # its released name
