# @package groups
# Train every parameter.
{}
