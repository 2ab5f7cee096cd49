"""The Huawei Ascend backend of TileLang."""
