#!/bin/sh
#DW persistentdw name=library
cat "${DW_PERSISTENT_library:?}/greeting"
