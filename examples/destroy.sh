#!/bin/sh
#DW destroy_persistent name=library
echo "the volume goes once this job has exited 0"
