# Keys beside _target_ go to the constructor, and can be overridden or swept: model.width=128
_target_: gated_conv.GatedConv
width: 64
depth: 4
kernel: 4
