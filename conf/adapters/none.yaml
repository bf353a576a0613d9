# @package _global_
adapters: []
