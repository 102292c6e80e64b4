"""Apache REEF's group-communication message, as its published proto2 schema has it."""

from shoal.wire.schema import Enum, declare, message_class

declare(
    "",
    {
        "GroupCommMessage": [
            "required Type type=1",
            "required string srcid=2",
            "required string destid=3",
            "string groupname=4",
            "string operatorname=5",
            # Incarnation numbers of `destid` and `srcid`, not versions of the protocol.
            "int32 version=6",
            "int32 srcVersion=7",
            "repeated GroupMessageBody msgs=8",
        ],
        "GroupCommMessage.Type": Enum(
            "Scatter=1 Gather=2 Broadcast=3 Reduce=4 AllGather=5 AllReduce=6 ReduceScatter=7"
            " SourceDead=8 SourceAdd=9 ParentAdd=10 ChildAdd=11 ParentDead=12 ChildDead=13"
            " ParentAdded=14 ChildAdded=15 ParentRemoved=16 ChildRemoved=17"
            " TopologySetup=18 UpdateTopology=19 TopologyUpdated=20 TopologyChanges=21"
        ),
        "GroupMessageBody": ["required bytes data=1"],
    },
    syntax="proto2",
)

GroupCommMessage = message_class("GroupCommMessage")
GroupMessageBody = message_class("GroupMessageBody")
