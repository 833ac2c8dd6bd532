"""Replace one image among a suite's tests."""

from seatrial.spec.errors import BadInput
from seatrial.spec.test import Test


def with_image(tests: list[Test], image: str, is_one_of_many: bool, problems: list[str]) -> list[Test]:
    """Return the tests, with this image in place of those of its repository, or else of the only one they have.

    `OLD=NEW` names another repository to replace. A test that keeps its image is returned as it is.
    """
    old, _, new = image.rpartition("=")
    images = {test.image for test in tests}
    replaced = {each for each in images if each and repository(each) == repository(old or new)}
    if not (replaced or old or is_one_of_many) and len(images) == 1 and None not in images:
        replaced = {each for each in images if each}
    if not (replaced or is_one_of_many):
        listed = ", ".join(sorted(each or "none" for each in images))
        problems.append(
            f"image replaces one image, and these tests have: {listed}; write OLD=NEW, or select fewer with only (-k)"
        )
    try:
        return [test.replace(image=new) if test.image in replaced else test for test in tests]
    except BadInput as error:
        problems += error.problems
        return tests


def repository(image: str) -> str:
    """Return an image's name without its tag or digest."""
    folder, slash, name = image.partition("@")[0].rpartition("/")
    return f"{folder}{slash}{name.partition(':')[0]}"
