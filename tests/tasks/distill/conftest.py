import pytest

from tests.tasks.distill.support import Studio, write_images, write_teacher


@pytest.fixture(scope="session")
def materials(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my materials [é]")
    write_images(folder / "images")
    write_teacher(folder / "teacher")
    return folder


@pytest.fixture
def studio(tmp_path, materials):
    return Studio(tmp_path, materials)


@pytest.fixture(scope="session")
def shared_studio(tmp_path_factory, materials):
    return Studio(tmp_path_factory.mktemp("shared"), materials)
