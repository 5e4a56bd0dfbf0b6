import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference():
    """The folder of real annotations, predictions, clips and COG files."""
    folder = os.environ.get("STVQA_REFERENCE_DATA")
    if not folder:
        pytest.skip("STVQA_REFERENCE_DATA does not name a folder of real data")
    return Path(folder)
