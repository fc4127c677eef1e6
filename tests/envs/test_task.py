import pytest

import nsbench


class OldPoseMixin:
    def placed(self, state):
        return None


@pytest.mark.parametrize(
    ("bases", "attributes"),
    [
        ((nsbench.Task,), {"placed": OldPoseMixin.placed}),
        ((nsbench.Robot,), {"placed": OldPoseMixin.placed}),
        ((OldPoseMixin, nsbench.Task), {}),
    ],
)
def test_task_subclass_with_the_old_pose_method_is_rejected(bases, attributes):
    with pytest.raises(TypeError, match=r"Old defines placed.* get_pose"):
        type("Old", bases, attributes)
